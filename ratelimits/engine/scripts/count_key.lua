-- Runs the counters of one key, and leaves in `answer` the one with the fewest calls left.
-- Nothing is charged yet: the new records are added to `unsaved`, which main.lua writes if every
-- key allows the call.
--
-- Returns `unsaved`, and the position of the next key in the budget. `unsaved` is a linked list,
-- whose links are {the next, key, records} to write in place, or {the next, the arguments of
-- keys.save}.
local function count_key(position, mode, now, cost, times, answer, unsaved)
  local key, shape, last_row, next_key, row = struct.unpack(KEY, ARGV[1], position)
  -- Read the key. If this budget was not the last to write it, `rewrite` rearranges it. A call
  -- that may take units away always reads all of it.
  local stored, expiry, stored_shape, rewrite = BLANK, 0, nil, nil
  if key > 0 then  -- slots have no records
    stored = redis.call('GET', KEYS[key])
    if stored then expiry, stored_shape = struct.unpack(HEADER, stored) end
    if stored_shape ~= shape or mode >= RESTORE or times < 0 or cost < 0 then
      stored, rewrite = use('keys').open(position, stored, now)
    end
  end

  local at, records, latest = HEADER_SIZE + 1, '', expiry
  while row <= last_row do
    local number, kind, role, weight, extras, amount, capacity, period, max_delay =
      struct.unpack(ROW, ARGV[1], row)
    -- One call needs `need` units to be left, and so fits while at most `room` are in use.
    -- No wait is within a `max_wait` of -1, so with that the algorithm only reads.
    local need = weight == BY_COST and cost or weight == IDLE and 0 or 1
    local units = weight == GATE and 0 or need * times
    local room = (need == 0 or mode >= CHARGE) and FOREVER or capacity - need
    local max_wait = mode == PEEK and -1 or mode == HOLD and role == BOOKS and max_delay or 0
    local never_fits, in_place = room < 0 and extras == 0, row == last_row and not rewrite
    if never_fits then room, max_wait = FOREVER, -1 end

    -- Ask the algorithm. A quota with `extras` has credits or overage.
    local count = mode < CHARGE and algorithm(kind, true)
      or use('bookkeeping')(rewrite and rewrite.moves[row])
    if extras > 0 then count = use('allowance')(count) end
    local used, wait, reset, record, record_expiry, size, more =
      count(stored, at, now, units, room, max_wait, amount, period, row, in_place)

    -- Anything but a plain yes goes into the report.
    if more and more.queue_full then max_wait = 0 end
    local passes = not never_fits and (wait == 0 or wait <= max_wait)
    if passes and mode ~= PEEK then used = used + units end
    local left = capacity > used and capacity - used or 0
    if more or not passes or mode == PEEK or mode == RESTORE then
      answer.report = answer.report or use('report')(mode)
      answer.report.add(row, passes, used, left, never_fits and FOREVER or wait, reset, more)
    end
    if passes and role ~= SHADOW then
      local calls = (kind == CONCURRENCY or need == 0) and 2^53 or left / need
      if calls < answer.calls or (calls == answer.calls and reset > answer.reset) then
        answer.calls, answer.counter, answer.left, answer.reset = calls, number, left, reset
      end
      if wait > 0 then answer.delay = math.max(answer.delay, wait) end
      if kind == FIXED_WINDOW and reset < answer.horizon then answer.horizon = reset end
    end

    if rewrite and passes then rewrite.charged(row, units, more or {}) end
    records, at = records .. record, at + size
    if record_expiry > latest then latest = record_expiry end
    row = row + (extras > 0 and extras or 1) * ROW_SIZE
  end

  -- The records go back in place, unless the key's layout, expiry or length has changed.
  if rewrite then
    return {unsaved, key, rewrite.close(records, latest)}, next_key
  elseif latest > expiry or HEADER_SIZE + #records ~= at - 1 then
    -- Moves are last in a directory. With no shape, the next call drops those that have expired.
    if latest > expiry and string.byte(stored, -ENTRY_SIZE) % KINDS > MOVES then shape = 0 end
    return {unsaved, key, records .. string.sub(stored, at), shape, latest, expiry}, next_key
  end
  return key > 0 and {unsaved, key, records} or unsaved, next_key
end
