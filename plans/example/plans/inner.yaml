description: Report this plan's version.
private: true
steps: []
return: v1
