"""`Fit`, the result of `fit`, with its standard errors, predictions and draws."""
