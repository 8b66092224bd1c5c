helpdesk:
  users: [helpdesk1]
admin:
  users: [admin]
  can: [view_all, cancel_any, freeze, publish_code]
deployer:
  users: [r10k]
  can: [publish_code]
