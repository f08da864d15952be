"""`python -m torch_limber` prints what a bug report should begin with."""

from ._src.runtime.installation import describe

if __name__ == "__main__":
    print(describe())
