"""Random linalg programs from a seed, and their comparison with the interpreter."""

from programs.batches import compile_seeds, judge_seeds
from programs.generator import generate
from programs.judge import Verdict, judge, judge_text

__all__ = ["Verdict", "compile_seeds", "generate", "judge", "judge_seeds", "judge_text"]
