"""What can go wrong in a fit: separation, unidentified parameters, early stops, and an energy that is not finite."""
