import inspect

import moeity
import moeity.distributed
import moeity.sglang
import moeity.transformers
import moeity.vllm

MODULES = [moeity, moeity.distributed, moeity.sglang, moeity.transformers, moeity.vllm]


def test_every_public_item_has_a_docstring():
    items = {f"{it.__name__}.{name}": getattr(it, name) for it in MODULES for name in it.__all__}
    for path, item in list(items.items()):
        members = vars(item) if inspect.isclass(item) else []
        items |= {f"{path}.{name}": getattr(item, name) for name in members if name[0] != "_"}
    code = {path: it for path, it in items.items() if callable(it) or inspect.isdatadescriptor(it)}
    assert {"moeity.Plan.moves", "moeity.Moe.route"} <= code.keys()
    assert [path for path, item in code.items() if not item.__doc__] == []
