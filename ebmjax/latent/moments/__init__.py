"""The method of moments of Chaganty and Liang."""
