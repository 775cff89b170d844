initial_global_assignments:
  1:
  - 0
  - 1
  - 2
  - 3
  - 0
  - 2
  2:
  - 2
  - 0
  - 3
  - 1
  - 2
  - 0
layer_updates_per_iter: 0
num_slots: 6
