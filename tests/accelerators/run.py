"""Lowers each entry of the operator database for CUDA and TPU. Arguments narrow it to the names that contain one."""

import collections
import sys
import zlib

import conftest  # noqa: F401 (the tests' own settings)

# isort: split

from accelerators import crossing, gaps
from opinfo.comparing import OPERATORS


def main(parts):
    tried, remarked = set(), collections.defaultdict(set)
    names = [name for name in OPERATORS if any(part in name for part in parts or [""])]
    for done, name in enumerate(
        sorted(names, key=lambda name: zlib.crc32(name.encode()))
    ):  # any prefix is a fair sample
        if done % 50 == 0:
            print(f"{done} of {len(names)}", flush=True)
        for is_dynamic in (False, True):
            try:
                found = crossing.of_operator(name, is_dynamic)
            except Exception as error:
                found = dict.fromkeys(crossing.PLATFORMS, f"was not recorded: {error!r:.160}")
            tried |= set() if found is None else {name}
            for kind, remark in (found or {}).items():
                remarked[kind].add(name)
                print(f"{kind:8}{'dynamic' if is_dynamic else 'static':8}{name}: {remark}", flush=True)
    for platform in crossing.PLATFORMS:
        lowered = len(tried - remarked[platform])
        print(f"{platform}: {lowered} of {len(tried)} entries lower ({lowered / max(len(tried), 1):.1%})")
    unlisted = {name for platform in crossing.PLATFORMS for name in remarked[platform] - gaps.UNLOWERED[platform]}
    print(f"not listed in gaps.py: {sorted(unlisted)}")
    return bool(unlisted)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
