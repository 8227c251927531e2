---
header:
  version:         3
  type:            0
  constant-tsc:    true
  nonstop-tsc:     true
  cycle-frequency: 1995310509
records:
  - { type: 0, func-id: 8, function: main, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378347560, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378515844, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378516062, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378516206, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378516458, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378516550, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378516612, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378516674, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378516826, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378516934, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378516998, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378517066, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378517130, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378517258, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378517344, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378517406, data: '' }
  - { type: 0, func-id: 3, function: recurse, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378517462, data: '' }
  - { type: 0, func-id: 5, function: run_thread, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378655588, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378655800, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378655908, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378655986, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378656054, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656116, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378656176, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656236, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378656302, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656364, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-enter, tsc: 3866378656430, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656494, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656628, data: '' }
  - { type: 0, func-id: 5, function: run_thread, cpu: 0, thread: 19528, process: 19527, kind: function-exit, tsc: 3866378656728, data: '' }
  - { type: 0, func-id: 4, function: log_events, args: [ 42 ], cpu: 0, thread: 19527, process: 19527, kind: function-enter-arg, tsc: 3866378768894, data: '' }
  - { type: 0, func-id: 4, function: log_events, cpu: 0, thread: 19527, process: 19527, kind: custom-event, tsc: 3866378769576, data: custom }
  - { type: 7, func-id: 4, function: log_events, cpu: 0, thread: 19527, process: 19527, kind: typed-event, tsc: 3866378770054, data: typed }
  - { type: 0, func-id: 4, function: log_events, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866378770266, data: '' }
  - { type: 0, func-id: 7, function: fork_child, cpu: 0, thread: 19527, process: 19527, kind: function-enter, tsc: 3866378770412, data: '' }
  - { type: 0, func-id: 6, function: run_child, cpu: 0, thread: 19529, process: 19529, kind: function-enter, tsc: 3866379337780, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19529, process: 19529, kind: function-enter, tsc: 3866379337930, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19529, process: 19529, kind: function-enter, tsc: 3866379338038, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19529, process: 19529, kind: function-exit, tsc: 3866379338112, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19529, process: 19529, kind: function-enter, tsc: 3866379338196, data: '' }
  - { type: 0, func-id: 1, function: leaf, cpu: 0, thread: 19529, process: 19529, kind: function-exit, tsc: 3866379338256, data: '' }
  - { type: 0, func-id: 2, function: call_leaf, cpu: 0, thread: 19529, process: 19529, kind: function-exit, tsc: 3866379338356, data: '' }
  - { type: 0, func-id: 6, function: run_child, cpu: 0, thread: 19529, process: 19529, kind: function-exit, tsc: 3866379338454, data: '' }
  - { type: 0, func-id: 7, function: fork_child, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866379628344, data: '' }
  - { type: 0, func-id: 8, function: main, cpu: 0, thread: 19527, process: 19527, kind: function-exit, tsc: 3866379632848, data: '' }
...
