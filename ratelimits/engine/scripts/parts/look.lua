-- Gives a function that reads a counter's record at a time, and charges nothing. That returns all
-- that the algorithm's `count` does.

return function(counter)
  local count = algorithm(counter.kind, true)
  return function(record, now)
    return count(record, 1, now, 0, FOREVER, -1, counter.amount, counter.period, counter.row)
  end
end
