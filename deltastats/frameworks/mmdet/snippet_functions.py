"""The source text of the functions that an MMDetection snippet adds to the user's config.

An assignment through `_base_` is lost where the file redefines that dict, and one through `model`
fails where it does not. These functions handle both cases. `config` is the file's `globals()`.

The config reader executes nothing, so it loads only definitions that `migrations.py` lists.
"""

SET_FUNCTION = r'''def deltastats_set(config, key, value, was=None):
    """Set a dotted key, whether this file or its _base_ defines it.

    Each container on its path is copied, because heads may share one.
    """
    *path, name = key.split('.')
    parent, base = (config, config.get('_base_'))
    for component in path:
        base = base.get(component) if isinstance(base, dict) else None
        index = int(component) if component.isdigit() else component
        if index == component and component not in parent:
            parent[component] = base if isinstance(base, (list, tuple)) else {}
        child = parent[index]
        parent[index] = dict(child) if isinstance(child, dict) else list(child)
        parent = parent[index]
    if was is not None:
        assert parent.get(name, (base or {}).get(name, 0)) == was, f'{key} is not {was}'
    parent[name] = value'''

RESIZE_FUNCTION = r'''def deltastats_resize(config, names, sizes):
    """Give these sizes to each resize step under these names, here and in the _base_."""
    files = [config, config.get('_base_', {})]
    assert any(('train_dataloader' in file for file in files)), 'this needs MMDetection 3'
    parts = [file.get(name) for file in files for name in names]
    is_used = any(parts)
    steps = []
    while parts:
        part = parts.pop()
        if isinstance(part, (list, tuple)):
            parts.extend(part)
        elif isinstance(part, dict) and 'Resize' in str(part.get('type')):
            steps.append(part)
        elif isinstance(part, dict):
            parts.extend(part.values())
    assert steps or not is_used, f'{names[0]} has no resize step'
    for step in steps:
        if 'scales' in step:
            step['scales'] = sizes
        else:
            step['scale'] = sizes if len(sizes) > 1 else sizes[0]'''
