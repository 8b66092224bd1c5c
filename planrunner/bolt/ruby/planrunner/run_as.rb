# frozen_string_literal: true

module Planrunner
  # PCP drops `_run_as` without a word, and runs the step as root.
  module RunAsWarning
    PARAMETERS = %i[targets task arguments options position].freeze

    def run_task_job(targets, task, arguments, options, position)
      user = options[:run_as]
      if user && user != 'root'
        logger.warn("PCP ignores _run_as: #{task.name} runs as root, not as #{user}")
      end
      super
    end
  end
end
