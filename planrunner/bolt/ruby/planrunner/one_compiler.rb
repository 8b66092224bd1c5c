# frozen_string_literal: true

module Planrunner
  # Bolt sets Puppet up once to learn which of a plan's parameters are Sensitive, and again to run
  # the plan. This shortcut has it learn that in the second compiler, before the plan begins.
  module OneCompiler
    module InApplication
      def run_plan(plan, targets, params: {})
        return super if targets&.any? || !pal.is_a?(InPal)

        pal.put_off_plan_info do |info|
          sensitive = params.keys.select { |name| info['parameters'].dig(name, 'sensitive') }
          executor.start_plan(plan_name: plan, params: params, sensitive: sensitive)
        end
        super
      end
    end

    module InPal
      # The next `get_plan_info` gives nothing. The block gets its answer when a compiler is there.
      def put_off_plan_info(&wanted)
        @wants_info = wanted
        @loaded = true # Puppet is, and the plan's compiler makes its own settings
      end

      def get_plan_info(plan_name, with_mtime: false)
        wanted = @wants_info or return super
        @wants_info = nil
        @put_off = -> { wanted.call(super(plan_name)) }
        { 'parameters' => {} }
      end

      def in_bolt_compiler(compiler_params: {})
        return yield @shared_compiler if @shared_compiler

        super do |compiler|
          catch_up(compiler) if @put_off
          yield compiler
        end
      end

      private def catch_up(compiler)
        @shared_compiler = compiler
        @put_off.call
      ensure
        @shared_compiler = @put_off = nil
      end
    end
  end
end
