# frozen_string_literal: true

require 'monitor'

module Planrunner
  # Bolt leaves its step lines and `out::message` to a thread of their own, so the plan's `notice` and
  # the worker's notes can overtake them. Here each line is written before the plan goes on.
  module LogOrder
    # Takes the place of that thread.
    class Publisher
      def initialize
        @lock = Monitor.new
      end

      # As on Bolt's thread, a line that cannot be written does not fail the plan.
      def post(*arguments)
        @lock.synchronize { yield(*arguments) }
      rescue StandardError
        nil
      end

      def shutdown; end

      def wait_for_termination; end
    end

    module InExecutor
      METHODS = {
        initialize: %i[concurrency analytics noop modified_concurrency future],
        publish_event: %i[event]
      }.freeze

      def initialize(*)
        super
        @publisher.shutdown
        @publisher = Publisher.new
      end
    end
  end
end
