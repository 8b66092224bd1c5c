# frozen_string_literal: true

module Planrunner
  # A warm Bolt's heap is kept small, so that its children share most of it.
  module Heap
    SLOTS_FOR_START = 25_000
    SLOTS_FOR_MANY_STEPS = 150_000
    MANY_STEPS = 20

    class << self
      # A child that runs short of free slots makes a full collection, which doubles its start.
      def prepare_for_children
        compact
        make_room(SLOTS_FOR_START)
        GC.start
      end

      # A plan of many steps takes about 6 MiB more, or it would collect every few steps.
      def note_step(count)
        without_collections { make_room(SLOTS_FOR_MANY_STEPS) } if count == MANY_STEPS
      end

      private

      # Objects that are old and packed stay on pages that the children share.
      def compact
        3.times { GC.start }
        GC.compact
      rescue NotImplementedError, NoMethodError
        nil
      end

      def make_room(slots)
        Array.new(slots) { Object.new }.clear
      end

      def without_collections
        GC.disable
        yield
      ensure
        GC.enable
      end
    end
  end
end
