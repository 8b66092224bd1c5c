helpdesk:
  users: [helpdesk1]
  # pe_roles: [Help desk]    # lets PE users with that role in, with their own tokens
admin:
  users: [admin]
  can: [view_all, cancel_any, freeze, publish_code]
deployer:
  users: [r10k]
  can: [publish_code]
