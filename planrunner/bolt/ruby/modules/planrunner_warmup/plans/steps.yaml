description: Load what YAML plans use.
parameters:
  word: {type: String, default: warm}
steps:
  - message: "${word}"
return: $word
