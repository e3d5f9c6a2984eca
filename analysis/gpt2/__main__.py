from analysis.gpt2.study import STUDY

STUDY.app()
