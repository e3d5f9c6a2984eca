"""Routing on a language model."""

from analysis.gpt2.study import STUDY

__all__ = ["STUDY"]
