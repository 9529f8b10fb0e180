"""`simulate`: finite-sample studies, at one true parameter vector or at many."""
