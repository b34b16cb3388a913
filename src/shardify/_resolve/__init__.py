"""Decisions: labels, ontologies, vocabulary, positions, filters and splits."""
