# frozen_string_literal: true

module Planrunner
  # Work that a forked Bolt can leave out. None changes what a plan sees, and no guard needs them.
  module Shortcuts
    # Only analytics reads this list, and making it takes longer than a short plan.
    module NoBundledContent
      private def bundled_content(_options)
        { 'Plan' => [], 'Task' => [], 'Plugin' => Bolt::Plugin::BUILTIN_PLUGINS }
      end
    end

    # Faraday parses all of the system's CAs even for plain HTTP, which is what the gateway speaks.
    module NoTrustStore
      def create_http(root_url)
        super.tap { |http| http.ssl.cert_store = OpenSSL::X509::Store.new if http.scheme == 'http' }
      end
    end

    # The client asks for each ended job's report, and Bolt never reads it.
    module NoReport
      def report; end
    end

    # Bolt waits half a second when no branch can go on, and also when the last has ended.
    module NoLastWait
      private def sleep(seconds)
        super unless plan_complete?
      end
    end

    # Setting the level that it already has compiles every logger's methods again.
    module SameLogLevel
      def level=(level)
        super unless level == :all && self.level.zero?
      end
    end

    # Each Bolt defines the same options, and they all write to the one hash that the parser has.
    module SameOptionParser
      def new(options)
        return @kept.tap { |parser| parser.instance_variable_set(:@options, options) } if @kept

        super.tap { |parser| @kept = parser if parser.instance_variable_get(:@options).equal?(options) }
      end
    end

    # Puppet lists the gems' folders again for each compiler.
    module SameGemFolders
      def directories
        @directories ||= super
      end
    end

    # Each Bolt parses the same definitions of its own types, and most of its parsers nothing else.
    module ParsedOnce
      PROGRAMS = {}

      def initialize; end

      def parser
        @parser ||= Puppet::Pops::Parser::Parser.new
      end

      def parse_string(text, file = nil)
        return super unless instance_of?(Puppet::Pops::Parser::EvaluatingParser)

        key = [text, file, Puppet[:tasks]]
        PROGRAMS.fetch(key) { PROGRAMS.frozen? ? super : PROGRAMS[key] = super }
      end
    end

    # Bolt's types load their classes' files again, which also empties Ruby's caches.
    module LoadedOnce
      def load_file(name, env)
        name.to_s.start_with?('bolt/') && $LOADED_FEATURES.include?(get_file(name, env)) ? true : super
      end
    end

    # For each module, a compile looks in every folder for a resource type named like a data type.
    module MissedOnce
      MISSED = {}

      def get_file(name, env)
        key = [name, search_directories(env)]
        super.tap { |file| MISSED[key] = true unless file } unless MISSED.key?(key)
      end
    end

    # Puppet builds an option for each of its settings, to read the few that Bolt gives it.
    module OnlyGivenOptions
      def optparse_addargs(options)
        @given_options ? super.select { |option| @given_options.include?(option.first) } : super
      end

      private def parse_global_options(args)
        @given_options = args if args.each_slice(2).all? { |option, _| include?(option.delete_prefix('--')) }
        super
      ensure
        @given_options = nil
      end
    end

    # Ends the warm-up. What it has kept is Bolt's own, and nothing of a run is added.
    def self.keep
      ParsedOnce::PROGRAMS.freeze
    end
  end
end
