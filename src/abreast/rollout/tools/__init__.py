"""Completions of several turns, between which the model calls tools."""
