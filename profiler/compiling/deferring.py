"""Keep batch norms and activations whole until the chains are chosen.

Inductor decomposes them as it traces, into arithmetic that differs from release to release.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from ckprof.profiler.compiling.matching import ACTIVATIONS, BATCH_NORM


def decompositions_for(traced: fx.GraphModule) -> dict[Any, Any]:
    """Inductor's, less those of a chain's steps if Dynamo's graph has no gradients.

    What a training graph saves and what it computes again is decided on the decomposed steps.
    """
    results = tree_leaves(
        [n.meta.get("example_value") for n in traced.graph.output_node().all_input_nodes]
    )
    trains = any(getattr(result, "requires_grad", False) for result in results)
    # Freezing folds a decomposed batch norm into the weights.
    whole = () if trains else (*ACTIVATIONS, *([] if config.freezing else [BATCH_NORM]))
    return {op: rule for op, rule in select_decomp_table().items() if op not in whole}


def decompose_deferred(module: fx.GraphModule) -> None:
    """Do what Inductor would have done to the steps that are left, in subgraphs too."""
    table = select_decomp_table()
    deferred = {BATCH_NORM, *ACTIVATIONS} & table.keys()
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in [node for node in part.graph.nodes if node.target in deferred]:
                _decompose(node, table)
            part.recompile()


def _decompose(node: Any, table: dict[Any, Any]) -> None:
    graph, inputs = node.graph, node.all_input_nodes
    values = [each.meta["val"] for each in inputs]

    def compute(*operands: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, operands, strict=True)).__getitem__
        )
        return node.target(*args, **kwargs)

    with detect_fake_mode(values), torch.no_grad():  # type: ignore[union-attr]
        parts = make_fx(compute, table)(*values).graph
    parts.eliminate_dead_code()
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(parts, copies)
    for user in list(node.users):
        if user.target is operator.getitem:
            user.replace_all_uses_with(result[user.args[1]])
            graph.erase_node(user)
        else:
            user.replace_input_with(node, result)
    graph.erase_node(node)
