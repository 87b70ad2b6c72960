# Writes the reference numbers for the spatial mixed model, so that the tests need no R.
# Debian: apt-get install r-cran-glmmtmb; then, in this folder: Rscript spatial.R
suppressMessages(library(glmmTMB))
set.seed(1)

n <- 300
spots <- data.frame(x = round(runif(n, 0, 2000)), y = round(runif(n, 0, 2000)), size = round(rlnorm(n, 0, 0.3), 3))
spots$region <- as.numeric(sin(spots$x / 400) + cos(spots$y / 300) > 0)
truth <- data.frame(mean = c(20, 8, 3, 1.5), variance = c(0.5, 1, 0.3, 0.6), range = c(150, 300, 200, 120))
for (g in seq_len(nrow(truth))) {
  field <- t(chol(truth$variance[g] * exp(-as.matrix(dist(spots[1:2])) / truth$range[g]))) %*% rnorm(n)
  spots[[paste0("gene_", g)]] <- rnbinom(n, mu = truth$mean[g] * spots$size * exp(0.5 * spots$region + field), size = 5)
}
write.csv(spots, "spatial_spots.csv", row.names = FALSE)

spots$position <- numFactor(spots$x / 200, spots$y / 200)
spots$section <- factor(1)
fits <- lapply(paste0("gene_", seq_len(nrow(truth))), function(gene) {
  model <- as.formula(paste(gene, "~ region + offset(log(size)) + exp(position + 0 | section)"))
  fit <- glmmTMB(model, spots, nbinom2, REML = TRUE)
  found <- coef(summary(fit))$cond["region", ]
  theta <- exp(getME(fit, "theta"))
  data.frame(
    gene, estimate = found[[1]], se = found[[2]],
    field_variance = theta[1]^2, field_range = 200 * theta[2], dispersion = 1 / sigma(fit)
  )
})
write.csv(do.call(rbind, fits), "spatial.csv", row.names = FALSE)
