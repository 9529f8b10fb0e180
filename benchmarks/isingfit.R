# glmnet's path for each column of a 0/1 table, and the choice by EBIC. Prints the seconds that the paths took.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(glmnet))
x <- as.matrix(read.csv(arguments[1]))
storage.mode(x) <- "double"
p <- ncol(x)
slopes <- matrix(0, p, p)
seconds <- 0
for (i in 1:p) {
  others <- x[, -i]
  seconds <- seconds + system.time(path <- glmnet(others, x[, i], family = "binomial"), gcFirst = FALSE)[["elapsed"]]
  best <- which.min(deviance(path) + path$df * (log(nrow(x)) + 0.5 * log(p - 1)))
  slopes[i, -i] <- path$beta[, best]
  slopes[i, i] <- path$a0[best]
}
write.csv(slopes, arguments[2], row.names = FALSE)
cat(seconds)
