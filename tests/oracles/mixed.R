# Writes the reference numbers for the mixed model, so that the tests need no R.
# Debian: apt-get install r-cran-glmmtmb r-cran-lmertest; then, in this folder: Rscript mixed.R
suppressMessages({
  library(glmmTMB)
  library(lmerTest)
})
set.seed(1)

patient <- rep(1:10, c(30, 55, 40, 70, 45, 60, 35, 50, 65, 40))
n <- length(patient)
within <- function(x) round(x - ave(x, patient), 4)
cells <- data.frame(patient, treated = as.numeric(patient > 5), depth = round(rnorm(n, rnorm(10, 0, 0.2)[patient], 0.4), 4))
cells$x1 <- within(rnorm(n))
cells$x2 <- within(0.5 * cells$x1 + rnorm(n))
sds <- c(0.4, 0.25, 0.25)
dispersion <- 0.3
genes <- c(dim = 0.8, bright = 6)
for (gene in names(genes)) {
  own <- sapply(sds, function(sd) rnorm(10, 0, sd))[patient, ]
  eta <- with(cells, depth + 0.5 * treated + own[, 1] + (0.5 * treated + own[, 2]) * x1 + (own[, 3] - 0.3) * x2)
  cells[[gene]] <- rnbinom(n, mu = genes[gene] * exp(eta), size = 1 / dispersion)
}
write.csv(cells, "mixed_cells.csv", row.names = FALSE)

cells$arm <- cells$treated - 0.5
random <- c(none = "", intercept = "+ (1 | patient)", slope = "+ (1 | patient) + (0 + x1 | patient) + (0 + x2 | patient)")
terms <- c("x1", "x2", "arm", "arm:x1", "arm:x2")
rows <- list()
for (gene in names(genes)) for (kind in names(random)) {
  model <- paste("~ depth + arm * (x1 + x2)", random[kind])
  fixed <- list(betad = -log(dispersion), theta = log(head(sds, c(none = 0, intercept = 1, slope = 3)[kind])))
  fixed <- Filter(length, fixed)
  fit <- glmmTMB(
    as.formula(paste(gene, model)), cells, nbinom2,
    start = fixed, map = lapply(fixed, function(values) factor(rep(NA, length(values))))
  )
  found <- coef(summary(fit))$cond[terms, ]
  row <- data.frame(gene, random = kind, term = terms, estimate = found[, 1], se = found[, 2])
  row[c("df", "scale", "intercept_variance", "x1_variance", "x2_variance")] <- 0
  if (kind != "none") {
    mu <- fitted(fit)
    cells$z <- log(mu) + (cells[[gene]] - mu) / mu
    cells$w <- mu / (1 + dispersion * mu)
    working <- lmer(as.formula(paste("z", model)), cells, weights = w)
    row$df <- coef(summary(working))[terms, "df"]
    row$scale <- sigma(working)^2
    variances <- unlist(VarCorr(working))
    row[7 + seq_along(variances)] <- as.list(variances)
  }
  rows[[length(rows) + 1]] <- row
}
write.csv(do.call(rbind, rows), "mixed.csv", row.names = FALSE)
