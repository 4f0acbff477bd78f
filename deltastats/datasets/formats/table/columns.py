"""Assigning a role (image, class, xmin, …) to the columns of a table, by header or by `columns`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from deltastats.datasets.box_formats import BoxFormat
from deltastats.utils.errors import InputError
from deltastats.utils.text import format_truncated_list, sanitize_text


class Role(Enum):
    """What a column holds. The values are the keys of `ReadOptions.columns`."""

    IMAGE = "image"
    DIRECTORY = "directory"
    CLASS = "class"
    CLASS_ID = "class_id"
    XMIN = "xmin"
    YMIN = "ymin"
    XMAX = "xmax"
    YMAX = "ymax"
    X = "x"
    Y = "y"
    X_CENTER = "x_center"
    Y_CENTER = "y_center"
    BOX_WIDTH = "box_width"
    BOX_HEIGHT = "box_height"
    BBOX = "bbox"
    ANGLE = "angle"
    IMAGE_WIDTH = "image_width"
    IMAGE_HEIGHT = "image_height"
    SPLIT = "split"
    CROWD = "crowd"
    IGNORE = "ignore"
    DIFFICULT = "difficult"
    TRUNCATED = "truncated"
    OCCLUDED = "occluded"


# Regular expressions for normalized column names, in order of precedence. Two columns that match
# the same expression are ambiguous.
_NAME_PATTERNS: dict[Role, Sequence[str]] = {
    Role.IMAGE: [
        *[
            "filename",
            "imagepath",
            "imagename",
            "imagefile",
            "imagefilename",
            "filepath",
            "imgpath",
            "imgname",
        ],
        *["file", "image", "img", "path", "imageid", "imgid", "frame", "fname", "patientid"],
    ],
    Role.CLASS: (
        "(class|category|label)name",
        "class|label|category|classlabel|classes|labels|categories",
        "name|.*(class|label|category|type|species)",
    ),
    Role.CLASS_ID: ("(class|category|label)id",),
    Role.XMIN: ("xmin|x1|left|minx|bboxxmin|bboxleft|bboxx1|xtl|x0",),
    Role.YMIN: ("ymin|y1|top|miny|bboxymin|bboxtop|bboxy1|ytl|y0",),
    Role.XMAX: ("xmax|x2|right|maxx|bboxxmax|bboxright|bboxx2|xbr",),
    Role.YMAX: ("ymax|y2|bottom|maxy|bboxymax|bboxbottom|bboxy2|ybr",),
    Role.X: ("(b?box)?x",),
    Role.Y: ("(b?box)?y",),
    Role.X_CENTER: ("xcent(er|re)|cent(er|re)x|cx|xc",),
    Role.Y_CENTER: ("ycent(er|re)|cent(er|re)y|cy|yc",),
    Role.BOX_WIDTH: ("b?box(width|w)", "w", "width"),
    Role.BOX_HEIGHT: ("b?box(height|h)", "h", "height"),
    Role.BBOX: ("b?box(es)?",),
    Role.ANGLE: ("(b?box)?(angle|rotation|theta)(deg|degrees|rad|radians)?",),
    Role.IMAGE_WIDTH: ("(image|img)(width|w)", "width", "w"),
    Role.IMAGE_HEIGHT: ("(image|img)(height|h)", "height", "h"),
    Role.SPLIT: ("split", "subset", "set"),
    Role.CROWD: ("iscrowd", "isgroupof"),
    Role.IGNORE: ("ignored?",),
    Role.DIFFICULT: ("(is)?difficult",),
    Role.TRUNCATED: ("(is)?truncated",),
    Role.OCCLUDED: ("(is)?occluded",),
}
# Columns that can distinguish two images with the same value in the image column.
_IMAGE_KEY_PATTERN = "|".join(
    [*_NAME_PATTERNS[Role.IMAGE], "(video|sequence|clip|frame|folder|directory)(id|name|index)?"]
)
_BOX_SIZE_ROLES = (Role.BOX_WIDTH, Role.BOX_HEIGHT)
# The sets of roles that define a box, in order of precedence, with the box format they imply.
_BOX_LAYOUTS: dict[tuple[Role, ...], BoxFormat | None] = {
    (Role.XMIN, Role.YMIN, Role.XMAX, Role.YMAX): "xyxy",
    (Role.XMIN, Role.YMIN, *_BOX_SIZE_ROLES): "xywh",
    (Role.X_CENTER, Role.Y_CENTER, *_BOX_SIZE_ROLES): "cxcywh",
    (Role.X, Role.Y, *_BOX_SIZE_ROLES): None,
    (Role.BBOX,): None,
}
_BOX_ROLES = frozenset(role for layout in _BOX_LAYOUTS for role in layout)


@dataclass(frozen=True)
class Columns:
    """The columns of a table.

    Attributes:
        names: The header cell of each column.
        indices: The column index of each role that the table has.
        box_indices: Four coordinate columns, or one column that holds all four numbers.
        stated_box_format: The box format that the header implies, or None.
        default_box_format: The box format if neither the header nor the options state one.
        image_key_indices: Other columns that may distinguish images, such as `video`.
        is_size_ambiguous: The size columns are named only `width` and `height`, so they may hold
            the size of the box.
    """

    names: Sequence[str]
    indices: Mapping[Role, int]
    box_indices: tuple[int, ...]
    stated_box_format: BoxFormat | None = None
    default_box_format: BoxFormat = "xywh"
    image_key_indices: tuple[int, ...] = ()
    is_size_ambiguous: bool = False


def make_headerless_columns(column_count: int) -> Columns:
    """Return keras-retinanet's 6 columns, followed by SKU-110K's image size if there are 8."""
    roles = [Role.IMAGE, Role.XMIN, Role.YMIN, Role.XMAX, Role.YMAX, Role.CLASS]
    roles = [*roles, Role.IMAGE_WIDTH, Role.IMAGE_HEIGHT][:column_count]
    indices = {role: index for index, role in enumerate(roles)}
    return Columns([role.value for role in roles], indices, (1, 2, 3, 4), default_box_format="xyxy")


def parse_column_roles(columns: Mapping[str, str] | None) -> dict[Role, str]:
    """Validate `ReadOptions.columns`. An empty column name means that no column has the role."""
    role_names = [role.value for role in Role]
    for role_name in columns or {}:
        if role_name not in role_names:
            raise InputError(
                f"--column has the unknown role {sanitize_text(role_name, 40)!r}; expected one of "
                f"{', '.join(role_names)}"
            )
    return {Role(role): str(name or "") for role, name in (columns or {}).items()}


def _normalize_names(header: Sequence[str]) -> list[str]:
    """Return the names in lower case, without punctuation or units in parentheses."""
    names = [re.sub(r"\([^()]*\)|[\W_]", "", cell.lower()) for cell in header]
    if {"x0", "y0", "x1", "y1"} <= set(names) and "x2" not in names:
        return [{"x1": "x2", "y1": "y2"}.get(name, name) for name in names]
    return names


def _find_named_columns(header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns called `name`, ignoring case if none matches exactly."""
    exact_indices = [index for index, cell in enumerate(header) if cell == name]
    return exact_indices or [i for i, cell in enumerate(header) if cell.lower() == name.lower()]


def _match_patterns(names: Mapping[int, str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match the first of `patterns` that has a match."""
    for pattern in patterns:
        if indices := [index for index, name in names.items() if re.fullmatch(pattern, name)]:
            return indices
    return []


def _select_column(header: Sequence[str], role: Role, candidate_indices: list[int]) -> int:
    if len(candidate_indices) == 1:
        return candidate_indices[0]
    names = [header[index] for index in candidate_indices]
    remedy = f"pass --column {role.value}=NAME" if len(set(names)) > 1 else "delete or rename one"
    raise InputError(
        f"has {len(names)} columns that could hold the {role.value}: "
        f"{format_truncated_list(names)}; {remedy}"
    )


def match_columns(header: Sequence[str], named_roles: Mapping[Role, str]) -> Columns | None:
    """Assign roles to the columns of `header`.

    Args:
        header: The cells of a row that may be the header.
        named_roles: Column names chosen by the user, which override the recognized names.

    Returns:
        None unless the row has an image column, a box and every column of `named_roles`.

    Raises:
        InputError: Two columns are equally plausible for one role, or the boxes are rotated.
    """
    candidates = {
        role: _find_named_columns(header, name) if name else []
        for role, name in named_roles.items()
    }
    if any(name and not candidates[role] for role, name in named_roles.items()):
        return None
    named_indices = {index for indices in candidates.values() for index in indices}
    free_names = {i: n for i, n in enumerate(_normalize_names(header)) if i not in named_indices}
    for role, patterns in _NAME_PATTERNS.items():
        candidates.setdefault(role, _match_patterns(free_names, patterns))

    named_box_roles = {role for role, name in named_roles.items() if name} & _BOX_ROLES
    layouts = [
        layout
        for layout in _BOX_LAYOUTS
        if named_box_roles <= set(layout) and all(candidates[role] for role in layout)
    ]
    if not layouts or not candidates[Role.IMAGE]:
        return None
    if "x3" in free_names.values() and not named_box_roles:
        raise InputError(
            "has four corners per row, so its boxes are rotated; convert them to axis-aligned boxes"
        )
    indices = {role: _select_column(header, role, candidates[role]) for role in layouts[0]}
    box_indices = tuple(indices.values())

    # `width` and `height` are the image's only if the box does not need them.
    free_names = {index: name for index, name in free_names.items() if index not in box_indices}
    for role in (Role.IMAGE_WIDTH, Role.IMAGE_HEIGHT):
        if role not in named_roles:
            candidates[role] = _match_patterns(free_names, _NAME_PATTERNS[role])
    if candidates[Role.CLASS_ID] and Role.CLASS not in named_roles:
        # Beside class ids, a column such as `file_type` is not taken for the class name.
        name_patterns = [*_NAME_PATTERNS[Role.CLASS][:-1], "name"]
        candidates[Role.CLASS] = _match_patterns(free_names, name_patterns)
        candidates[Role.CLASS] = candidates[Role.CLASS] or candidates[Role.CLASS_ID]
    for role, candidate_indices in candidates.items():
        if candidate_indices and role not in _BOX_ROLES:
            indices[role] = _select_column(header, role, candidate_indices)

    image_key_indices = tuple(
        index
        for index in _match_patterns(free_names, [_IMAGE_KEY_PATTERN])
        if index != indices[Role.IMAGE] and not {Role.IMAGE, Role.DIRECTORY} & named_roles.keys()
    )
    return Columns(
        names=header,
        indices=indices,
        box_indices=box_indices,
        stated_box_format=_BOX_LAYOUTS[layouts[0]],
        image_key_indices=image_key_indices,
        is_size_ambiguous=free_names.get(indices.get(Role.IMAGE_WIDTH, -1)) in ("width", "w"),
    )


def describe_unmatched_header(header: Sequence[str], named_roles: Mapping[Role, str]) -> str:
    """Return the error message for a `header` for which `match_columns` returned None."""
    column_list = format_truncated_list(header, 12, max_length=40)
    for role, name in named_roles.items():
        if name and not _find_named_columns(header, name):
            return (
                f"has no column {sanitize_text(name, 40)!r} for --column {role.value}; its columns "
                f"are: {column_list}"
            )
    return (
        f"has no known header for an image and a box (its columns are: {column_list}); name the "
        "columns filename, class, xmin, ymin, xmax and ymax, or pass --column ROLE=NAME, as in "
        "--column image=photo --column xmin=left"
    )
