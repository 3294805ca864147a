from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def place(name, comment):
    """The `file:line` that ends in this comment."""
    lines = (PROGRAMS / name).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f" {comment}")]
    return f"{PROGRAMS / name}:{number}"


def sources(finding):
    return [site["source"] for site in finding["sites"]]
