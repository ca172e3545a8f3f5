"""Extraction of code blocks from the Markdown documentation."""

import re
import shlex
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
PAGES = sorted(path for pattern in ("*.md", "docs/*.md", "models/*/*.md") for path in PROJECT_ROOT.glob(pattern))


def extract_code_blocks(page_path, language):
    """Return the content of each fenced `language` block. `page_path` can be relative to `PROJECT_ROOT`."""
    return re.findall(rf"^```{language}\n(.*?)^```", (PROJECT_ROOT / page_path).read_text(), re.MULTILINE | re.DOTALL)


def extract_commands(page_path):
    """Return the argument list of each command in the `sh` blocks of `page_path`."""
    lines = "".join(extract_code_blocks(page_path, "sh")).replace("\\\n", " ").splitlines()
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]
