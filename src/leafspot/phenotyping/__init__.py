"""Measurements, tables and epidemiology."""
