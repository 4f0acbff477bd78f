"""Write docs/report.schema.json from the Report's types."""

import json
from pathlib import Path

import msgspec

from deltastats.report.schema import BaseReport

header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "deltastats report"}
text = json.dumps(header | msgspec.json.schema(BaseReport), indent=1, ensure_ascii=False)
(Path(__file__).parent.parent / "docs/report.schema.json").write_text(text + "\n", "utf-8")
