"""The codes of the findings that `fix` resolves by default, by repairing or dropping."""

REPAIRABLE_CODES = frozenset(
    {
        "broken-row",
        "broken-label-file",
        "class-beyond-names",
        "label-without-image",
        "label-without-size",
        "voc-unloadable",
        "csv-unloadable",
        "unknown-image",
        "missing-box",
        "non-finite-box",
        "degenerate-box",
        "outside-image",
        "duplicate-id",
        "reversed-box",
        "rotated-box",
        "absent-key",
        "wrong-type",
        "mismatched-id",
        "file-encoding",
        "other-box-format",
        "repeated-category",
        "missing-image",
        "unreadable-image",
    }
)
