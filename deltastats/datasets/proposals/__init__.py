"""Readers of proposal files. Each gives a ProposalFile."""
