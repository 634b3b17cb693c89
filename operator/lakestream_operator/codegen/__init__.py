"""Generates the CRDs and the manual's reference tables from the models."""
