# Writes the reference numbers in this folder, so that the tests need no R.
# Debian: apt-get install r-cran-clubsandwich r-cran-spatstat.explore; then, in this folder: Rscript make.R
suppressMessages({
  library(clubSandwich)
  library(spatstat.explore)
})
set.seed(1)

patients <- do.call(rbind, lapply(c(5, 8, 15), function(n) {
  precision <- round(rgamma(n, 2, 0.05), 3)
  data.frame(
    cohort = n, treated = as.numeric(seq_len(n) > 0.4 * n), age = round(rnorm(n), 3),
    precision = precision, slope = round(rnorm(n, 0.2, 1.5 / sqrt(precision)), 4)
  )
}))
cr2 <- do.call(rbind, lapply(split(patients, patients$cohort), function(d) {
  do.call(rbind, lapply(c("1", "treated", "treated + age"), function(terms) {
    fit <- lm(as.formula(paste("slope ~", terms)), d, weights = precision)
    variance <- vcovCR(fit, cluster = seq_len(nrow(d)), type = "CR2", inverse_var = TRUE)
    test <- coef_test(fit, variance, test = "Satterthwaite")
    data.frame(cohort = nrow(d), terms = terms, estimate = test$beta, se = test$SE, df = test$df_Satt)
  }))
}))
write.csv(patients, "cr2_patients.csv", row.names = FALSE)
write.csv(cr2, "cr2.csv", row.names = FALSE)

n <- 60
cells <- data.frame(x = round(runif(n, 0, 200), 2), y = round(runif(n, 0, 120), 2), cell_type = sample(c("A", "B"), n, TRUE))
window <- owin(range(cells$x), range(cells$y))
for (edge in c("diggle", "uniform", "none")) {
  for (type in c("A", "B")) {
    own <- cells[cells$cell_type == type, ]
    density <- densityfun(ppp(own$x, own$y, window), sigma = 25, edge = edge != "none", diggle = edge == "diggle")
    cells[[paste(edge, type, sep = "_")]] <- signif(density(cells$x, cells$y) * pi * 25^2, 9)
  }
}
write.csv(cells, "niches_sigma25.csv", row.names = FALSE)
