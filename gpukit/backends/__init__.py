"""Whatever runs or assembles a Plan. A backend knows no op."""
