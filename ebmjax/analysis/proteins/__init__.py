"""Potts models of sequence families: contacts, mutations and the check of their draws."""
