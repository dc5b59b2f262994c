"""Train the edges of an irregular graph, and list the paths that carry its norm."""

import torch

import dagnorm as dn

edges = [
    ("a", "h", 0.5, "param"),
    ("b", "h", -0.5, "param"),
    ("one", "h", 0.1, "param"),
    ("h", "r", 1.0, "relu"),
    ("r", "y", 0.3, "param"),
    ("b", "y", 1.0, "fixed"),
    ("a", "y", 0.2, "param"),
]
module = dn.Graph.from_edges(edges, inputs=["a", "b"], outputs=["y"], constant="one").as_module()
optimiser = dn.ProximalAdam(module.parameters(), dn.PathPenalty(module), strength=1e-4, lr=0.02)
X = 2 * torch.rand(256, 2, generator=torch.manual_seed(0)) - 1
for _ in range(300):
    optimiser.zero_grad()
    (module(X)[:, 0] - X.amax(1)).square().mean().backward()  # max(a, b) is b + relu(a − b)
    optimiser.step()

for path in dn.heaviest_paths(module.to_graph()):
    print(" → ".join(path.neurons), f"has mass {path.mass:.3f}")
