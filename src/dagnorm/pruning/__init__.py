"""Smaller models: `prune` sets weights to zero, and `shrink` removes whole channels.

For `prune`, read ``masking.py`` first. ``maskable`` finds the weights that can take a mask,
``weights`` scores and masks them, and ``allocation`` has the formulas of the default ranking.

For `shrink`, read ``shrinking.py`` first. ``channels`` finds the channels that must go together,
``idle_channels`` those that do nothing, and ``channel_choice`` the weakest. ``surgery`` cuts them
out of a copy of the model.

Neither needs data: ``noise`` estimates what each layer reads from random inputs. ``files`` writes
the result of either to a new file.
"""
