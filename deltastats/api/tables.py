"""`boxes` and `matches`: the matcher's results as DataFrames."""

from typing import TYPE_CHECKING

from deltastats.api.measure import GroundTruth, measure_data, open_run
from deltastats.api.options import MeasureKeywords, document_options, parse_options
from deltastats.render.dataframe import build_dataframe
from deltastats.report.columns import build_box_columns, build_match_columns

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import Unpack


@document_options
def boxes(ground_truth: GroundTruth, **keywords: "Unpack[MeasureKeywords]") -> "pd.DataFrame":
    """Tabulate how each annotation matches the anchors at the test-time size.

    Args:
        ground_truth: As for `compute`.

    Returns:
        One row for each annotation, including invalid ones, in file order: its box in original
        pixels, its match status, its best anchor and the codes of its findings.
    """
    measured = measure_data(ground_truth, parse_options(keywords))
    return build_dataframe(build_box_columns(measured.run, measured.report.findings))


@document_options
def matches(ground_truth: GroundTruth, **keywords: "Unpack[MeasureKeywords]") -> "pd.DataFrame":
    """Tabulate the positive matches of each measured stage.

    Args:
        ground_truth: As for `compute`.

    Returns:
        One row for each positive in each pass, with its unweighted dx, dy, dw and dh. Weighted by
        the `weight` column, a stage's deltas have the mean and σ of its report.
    """
    return build_dataframe(build_match_columns(open_run(ground_truth, **keywords)))
