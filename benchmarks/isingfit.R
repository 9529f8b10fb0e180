# glmnet's path for each column of a 0/1 table, and the choice by EBIC. Prints the seconds that the paths took.
# The arguments are the table, a file for the slopes, and optionally a file with the rows' counts in each resample.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(glmnet))
whole <- as.matrix(read.csv(arguments[1]))
storage.mode(whole) <- "double"
counts <- if (length(arguments) > 2) as.matrix(read.csv(arguments[3], header = FALSE)) else matrix(1, 1, nrow(whole))
p <- ncol(whole)
slopes <- matrix(0, nrow(counts) * p, p)
seconds <- 0
for (resample in 1:nrow(counts)) {
  x <- whole[rep(1:nrow(whole), counts[resample, ]), ]
  for (i in 1:p) {
    others <- x[, -i]
    seconds <- seconds + system.time(path <- glmnet(others, x[, i], family = "binomial"), gcFirst = FALSE)[["elapsed"]]
    best <- which.min(deviance(path) + path$df * (log(nrow(x)) + 0.5 * log(p - 1)))
    row <- (resample - 1) * p + i
    slopes[row, -i] <- path$beta[, best]
    slopes[row, i] <- path$a0[best]
  }
}
write.csv(slopes, arguments[2], row.names = FALSE)
cat(seconds)
