# frozen_string_literal: true

module Planrunner
  # Bolt's orchestrator client has five connections, and fails a step that waits 0.5 s for one.
  module WidePool
    PARAMETERS = %i[name proxy pool_size].freeze
    # Above Bolt's 100 threads, so that each parallel step can have a request open.
    CONNECTIONS = 256

    # Faraday looks for `name` as the first parameter.
    def initialize(name: nil, **options)
      super(name: name, **options.merge(pool_size: CONNECTIONS))
    end
  end
end
