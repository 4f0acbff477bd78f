"""The public Report class: a BaseReport with a method for each output format."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import structs

from deltastats.api.display import join_lines, save_plot
from deltastats.api.recipe import Recipe
from deltastats.datasets.dataset import Dataset
from deltastats.matching.run import Run, RunOptions
from deltastats.report import schema
from deltastats.stats.results import GroupBy
from deltastats.utils.errors import InputError
from deltastats.utils.files import PathLike, write_output
from deltastats.utils.output_kinds import REPORT_JSON

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Report(schema.BaseReport, kw_only=True, dict=True):
    """The regression targets of one dataset under one recipe. Attributes are the JSON's keys."""

    recipe: Recipe | None

    @classmethod
    def from_base(cls, base: schema.BaseReport, input_paths: Sequence[PathLike] = ()) -> "Report":
        """Copy the fields of `base`. `save` and `plot` refuse to replace any of `input_paths`."""
        fields = structs.asdict(base)
        fields["recipe"] = base.recipe and Recipe.from_spec(base.recipe, input_paths)
        report = cls(**fields)
        report.input_paths.extend(input_paths)
        return report

    @cached_property
    def input_paths(self) -> list[PathLike]:
        """The files that were read to make this report. They are not serialized."""
        return []

    def __str__(self) -> str:
        from deltastats.render.terminal import render_report_lines

        return join_lines(render_report_lines(self))

    def _repr_html_(self) -> str:
        from deltastats.render.notebook import render_report_fragment

        return render_report_fragment(self)

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the report as JSON.

        Args:
            path: The destination. An existing file must be empty or a JSON report.
            force: Replace any other file too, unless it is an input of this report.
        """
        content = self.to_json().encode()
        write_output(path, content, REPORT_JSON, input_paths=self.input_paths, force=force)

    def to_frame(self, by: GroupBy | None = None) -> "pd.DataFrame":
        """Return one row for each stage and coordinate.

        Args:
            by: "category", "size" or "level" for one row for each such group instead.
        """
        import pandas as pd

        from deltastats.render.dataframe import STATISTICS_COLUMNS, build_statistics_rows

        frame = pd.DataFrame(
            build_statistics_rows(self, by), columns=list(STATISTICS_COLUMNS)
        ).astype(STATISTICS_COLUMNS)
        return frame if by else frame.drop(columns=["by", "group"])

    def findings_frame(self) -> "pd.DataFrame":
        """Return one row for each finding."""
        from deltastats.render.dataframe import build_dataframe
        from deltastats.report.columns import build_finding_columns

        return build_dataframe(build_finding_columns(self.findings))

    def plot(self, path: PathLike | None = None, *, force: bool = False) -> "Figure":
        """Draw the histograms of the deltas and the anchor coverage.

        Args:
            path: A .png, .svg or .pdf file to write. An existing one must be a deltastats plot.
            force: Replace any other file too, unless it is an input of this report.

        Returns:
            The matplotlib figure.
        """
        from deltastats.render.plot import plot_report

        return save_plot(plot_report(self), path, self.input_paths, force)

    def to_csv(self, by: GroupBy | None = None) -> str:
        """Return the statistics as CSV; `by` adds rows for each category, size or level."""
        from deltastats.render.csv import render_report_csv

        return render_report_csv(self, by)

    def to_markdown(self, by: GroupBy | None = None) -> str:
        """Return a Markdown summary; `by` adds a table by category, size or level."""
        from deltastats.render.markdown import render_report_markdown

        return render_report_markdown(self, by)

    def to_html(self, data: Dataset | None = None) -> str:
        """Return a self-contained page.

        Args:
            data: The result of `load(..., images=DIR)`, to add image crops of the worst boxes.
        """
        from deltastats.render.html import render_report_page

        return render_report_page(self, None if data is None else self._recreate_run(data))

    def _recreate_run(self, data: Dataset) -> Run:
        if not (
            self.recipe
            and isinstance(data, Dataset)
            and (data.source_names, len(data.annotations.ids))
            == (self.data.files, self.data.annotations)
        ):
            raise InputError(
                "data must be the dataset that the report was measured on; pass the result of "
                "deltastats.load(PATH, images=DIR)"
            )
        return Run(data, self.recipe, RunOptions(seed=self.settings.seed))

    def export(self, to: str, raw: bool = False, *, measured_weights: bool = False) -> str:
        """Return a config snippet with the weights that the verdicts decide on.

        Args:
            to: The target framework, such as "mmdet".
            raw: Write the unrounded 1/σ and the means of every measured stage.
            measured_weights: Write the rounded 1/σ even if the verdict is to keep the weights.
        """
        from deltastats.frameworks.export import export_report

        return export_report(self, to, raw, measured_weights)
