description: Log one message. No node is touched.
parameters:
  message:
    type: String
    description: What to say.
steps:
  - message: $message
