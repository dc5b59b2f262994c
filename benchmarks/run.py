"""Run benchmarks, and print their results as the Markdown tables of docs/benchmarks.md."""

import argparse
import warnings

import ablations
import answering
import certificates
import continuation
import estimator
import graphs
import lipschitz
import losses
import networks
import pruning
import ranges
import shrinking
import tables
from harness import print_header

PARTS = {
    "measuring": [print_header, networks.measuring],
    "speed": [
        print_header,
        networks.training,
        graphs.against_scipy,
        tables.reading,
    ],
    "scale": [graphs.scaling, estimator.scaling],
    "answering": [answering.against_catboost],
    "accuracy": [estimator.against_catboost],
    "more-tables": [estimator.more_tables],
    "unseen-tables": [estimator.unseen_tables],
    "depth": [estimator.where_depth_pays, estimator.kernel_rate],
    "linear": [estimator.linear_signal],
    "ablations": [ablations.each_heuristic],
    "continuation": [continuation.forecasts, continuation.top_tenths, continuation.ordinary_splits],
    "monotone": [estimator.monotone],
    "importances": [estimator.importances],
    "losses": [losses.against_the_same_loss],
    "certificates": [
        certificates.on_a_holdout,
        certificates.without_a_holdout,
        certificates.rare_events,
        certificates.intervals,
        certificates.streaming,
    ],
    "pruning": [pruning.pretrained, pruning.small_mlps],
    "shrinking": [shrinking.against_torch_pruning, shrinking.by_half, shrinking.recipe],
    "lipschitz": [lipschitz.tightness, lipschitz.cost],
    "ranges": [ranges.certified_accuracy, ranges.cost, ranges.table_model],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default speed")
    parts = parser.parse_args().parts or ["speed"]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    warnings.simplefilter("ignore")
    for part in parts:
        for benchmark in PARTS[part]:
            benchmark()
