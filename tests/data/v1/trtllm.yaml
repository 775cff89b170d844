num_slots: 6
layer_updates_per_iter: 0
initial_global_assignments:
  1: [0, 3, 2, 2, 0, 1]
  2: [3, 1, 2, 3, 0, 2]
