"""Capturing a PyTorch model: run its forward once, and record each operator as a node.

Read ``capturing`` first. It calls the other files in this order:

1. ``signature`` turns the user's example into inputs, and finds the tensors in the result.
2. ``state`` runs the model in eval mode and undoes its side effects, with a ``snapshot`` of the
   Python objects that are ``reachable`` from it. That snapshot later tells if the model changed.
3. ``tracer`` builds the nodes. It gets each of PyTorch's ``operators`` from the ``watcher``, finds
   the operands in ``memory``, and applies a rule of ``aten``. ``shape_only`` skips the arithmetic.
4. ``check`` compares the nodes with the model on a second input, and ``batch_sizes`` on batches.

``builders``, ``weights`` and ``exported`` make a model from a name, a checkpoint or a .pt2 file.
"""
