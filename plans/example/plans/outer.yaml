description: Report this plan's version and, after a nap, that of a sub-plan.
parameters:
  targets:
    type: TargetSpec
    description: Where to nap.
  seconds:
    type: Integer[0]
    default: 3
    description: How long there is to deploy in between.
steps:
  - task: example::nap
    targets: $targets
    parameters:
      seconds: $seconds
  # Bolt reads a sub-plan only when it is called, so from a live tree this could be newer.
  - name: inner
    plan: example::inner
return:
  outer: v1
  inner: $inner
