-- Check every counter, then charge all of them or none. Times are whole milliseconds.
--
-- KEYS     Records keys, and a sorted set for each sliding log and concurrency counter.
-- ARGV[1]  13 doubles for each counter, in the order that the main loop unpacks. See budget.py.
-- ARGV[2]  6 doubles:
--   mode   HIT      charge if everything fits
--          HOLD     the same, but a bucket may give a turn up to its max_delay ahead
--          LEASE    HIT up to `times` times over, taking at most 1/`token` of what is left
--          PEEK     charge nothing
--          CHARGE   charge `times` times whether it fits or not; below zero, give back
--          RENEW    extend the slot `token`
--          RESTORE  SQL knows of `cost` units that count until `since`: add them, unless the
--                   record already holds them. With `times` 2, hold at least that many
--          RESET    forget these counters
--   now    0 for Redis's clock
--   cost, times
--   since  for CHARGE, when the units were spent; 0 for now
--   token  names a concurrency slot
--
-- Reply    Doubles: verdict, counter, remaining, reset, wait, now, extra, horizon.
--          Allowed: `counter` is the closest to running out (0 if none), `wait` is how long to
--          hold the request, `extra` how many times it was charged, and `horizon` the time left
--          in the first fixed window to end.
--          Refused: `counter` has the longest `wait`; `extra` is the max_delay within which every
--          refusing counter would have room, or 0.
--          Then, for PEEK and RESTORE, used and reset of each counter; for other modes, the
--          number of each shadow counter that would have refused.
--
-- A records key holds one MessagePack map: 0 -> a Unix second, and counter id -> record. A record
-- is {kind, expiry in ms after that second, units, ...}; kind has SAVED added once SQL has a copy.
-- No record depends on the limit's amount, so editing a limit keeps what was spent.
--
-- Redis builds every closure and upvalue anew on each call, at a cost near that of the counting
-- itself. So the main loop is not a function, and only the algorithms in use are built.

local HIT, HOLD, LEASE, PEEK, CHARGE, RENEW, RESTORE, RESET = 1, 2, 3, 4, 5, 6, 7, 8
local BUCKET, FIXED, SLIDING, LOG, LEAKY, SLOTS, SAVED = 1, 2, 3, 4, 5, 6, 8
local ALLOWED, REFUSED, NEVER_FITS, FOREVER = 0, 1, 2, math.huge

local mode, now, cost, times, since, token = struct.unpack('<dddddd', ARGV[2])
local grace = 600000  -- added to expiries, since a supplied clock may stand still
if now == 0 then
  local time = redis.call('TIME')
  now, grace = time[1] * 1000 + math.floor(time[2] / 1000), 0
end
local t = now % 1000  -- now, on the scale that records use
local queued  -- sorted-set writes, run once the verdict is known

-- floor(a * b / c) and the remainder, exact even where a * b does not fit a double.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2^52 then
    local remainder = product % c
    return (product - remainder) / c, remainder
  end
  local part = math.fmod(a, c)
  local quotient, remainder = 0, 0
  for shift = 44, 0, -11 do
    remainder = remainder * 2048 + part * (math.floor(b / 2^shift) % 2048)
    local digit = math.floor(remainder / c)
    quotient, remainder = quotient * 2048 + digit, remainder - digit * c
  end
  return (a - part) / c * b + quotient, remainder
end

-- An algorithm takes a record, the most that may be in use for the call to fit (`room`), the
-- `units` to charge, and the longest wait at which to charge them (`patience`). It updates the
-- record in place and returns: units in use before the charge, the wait, and the time to reset.
local function algorithm(kind, slot)

  -- Token bucket and leaky bucket.
  -- {kind, expiry, level, drained part of the next unit (in 1/period), ms from write to expiry}
  if kind == 1 then return function(record, room, units, patience, amount, period)
    local level, part, left = record[3], record[4] or 0, record[2] - t
    local elapsed = (record[5] or 0) - left
    if level > 0 and elapsed > 0 then
      local whole, rest = muldiv(elapsed, amount, period)
      level, part = level - whole, part + rest
      if part >= period then level, part = level - 1, part - period end
    end
    if level <= 0 then level, part = 0, 0 end

    local wait = 0
    if level > room then
      local whole, rest = muldiv(level - room, period, amount)
      wait = math.min(whole + math.ceil((rest - part) / amount), left)
    end
    local after, reset = wait <= patience and level + units or level, 0
    if after > 0 then
      local whole, rest = muldiv(after, period, amount)
      reset = whole + math.ceil((rest - part) / amount)
    else
      after, part = 0, 0
    end
    if wait <= patience then
      if units > 0 then left = reset < 2^42 and reset or 2^42 end
      record[2], record[3], record[4], record[5] = t + left, after, part, left
    end
    return level, wait, reset < left and reset or left
  end end

  -- Fixed window. `starts`, `ends` and `next_ends` are calendar edges, or 0.
  -- {kind, expiry, count}
  if kind == 2 then return function(record, room, units, patience, _, period, _,
                                    starts, ends, next_ends)
    if starts == 0 or now >= next_ends then
      starts = now - now % period
      ends = starts + period
    elseif now >= ends then
      starts, ends = ends, next_ends
    elseif now < starts then
      starts, ends = starts - period, starts
    end
    if record[2] == t then record[2] = t + ends - now end
    local count, left = record[3], record[2] - t
    local wait = count > room and left or 0
    if wait <= patience and (since == 0 or since >= starts) then
      record[3] = count + units > 0 and count + units or 0
    end
    return count, wait, left
  end end

  -- Sliding window. Two runs of units, each at most a period long and taken as evenly spread from
  -- its first charge to its last. That is exact for a burst and for steady traffic.
  -- {kind, expiry, count, span, older count, gap between the runs, older span}
  if kind == 3 then return function(record, room, units, patience, _, period)
    local count, last = record[3], record[2] - period
    local first = last - (record[4] or 0)
    local older, older_last, older_span = record[5] or 0, first - (record[6] or 0), record[7] or 0
    if count == 0 then
      first, last = t, t
    elseif t >= first + period then
      older, older_last, older_span, count, first, last = count, last, last - first, 0, t, t
    end
    local used, age = count, t - period - (older_last - older_span)
    if older == 0 or age >= older_span then
      older = 0
    else
      used = count + (age < 0 and older or older - 1 - muldiv(older - 1, age, older_span))
    end

    local wait = 0
    if used > room then  -- until the nth unit of one of the runs leaves
      local nth, size, from, span = count - room, count, first, last - first
      if nth <= 0 then
        nth, size, from, span = older + nth, older, older_last - older_span, older_span
      end
      local whole, rest = 0, 0
      if nth > 1 then whole, rest = muldiv(span, nth - 1, size - 1) end
      wait = from + whole + (rest > 0 and 1 or 0) + period - t
    end
    if wait <= patience and units ~= 0 then
      local spent = since - now + t
      if units > 0 then
        count, last = count + units, last > t and last or t
      elseif since == 0 or spent >= first then
        count = math.max(count + units, 0)
      elseif spent >= older_last - older_span then
        older = math.max(older + units, 0)
      end
      record[2], record[3], record[4] = last + period, count, last - first
      if older > 0 then
        record[5], record[6], record[7] = older, first - older_last, older_span
      elseif record[5] then
        record[7], record[6], record[5] = nil, nil, nil
      end
    end
    return used, wait, record[2] - t
  end end

  local call, format = redis.call, string.format
  local function queue(...)
    queued = queued or {}
    queued[#queued + 1] = {...}
  end

  -- Sliding log. The sorted set has a member for each millisecond with a charge, scored by the
  -- running total.
  -- {kind, expiry, units in the set, running total before its first member}
  if kind == 4 then return function(record, room, units, patience, _, period, set)
    local fresh, gone, expired = not record[4], record[4] or 0, 0
    local total = gone + record[3]
    local step, growth = fresh and 0 or 1, 2
    while step >= 1 do  -- gallop to the last expired member
      local entry = call('ZRANGE', set, expired + step - 1, expired + step - 1, 'WITHSCORES')
      if entry[1] and entry[1] + period <= now then
        expired, gone = expired + step, tonumber(entry[2])
      else
        growth = 0.5
      end
      step = step * growth
    end

    local used, wait = total - gone, 0
    if used > room then
      local last = call('ZRANGEBYSCORE', set, total - room, '+inf', 'LIMIT', 0, 1)[1]
      wait = last and last + period - now or record[2] - t
    end
    if wait > patience or units == 0 or (fresh and units < 0) then
      return used, wait, record[2] - t
    end

    local function lower(above, by)
      local entries = call('ZRANGEBYSCORE', set, above + 1, '+inf', 'WITHSCORES')
      for i = 1, #entries, 2 do queue('ZADD', set, entries[i + 1] - by, entries[i]) end
      total = total - by
    end

    if fresh then queue('DEL', set) end
    if expired > 0 then queue('ZREMRANGEBYSCORE', set, '-inf', gone) end
    if units > 0 then
      if gone > 2^52 then  -- keep totals where doubles are exact
        lower(gone, gone)
        gone = 0
      end
      record[2], total = math.max(record[2], t + period), total + units
      queue('ZADD', set, total, format('%d', record[2] - t + now - period))
      queue('PEXPIRE', set, format('%d', record[2] - t + grace))
    else
      local member = format('%d', since)
      local score = tonumber(call('ZSCORE', set, member) or 0)
      if score > gone then
        local before = call('ZREVRANGEBYSCORE', set, score - 1, '-inf', 'WITHSCORES', 'LIMIT', 0, 1)
        local held = score - (before[2] or gone)
        lower(score - 1, math.min(-units, held))
        if -units >= held then queue('ZREM', set, member) end
      end
    end
    record[3], record[4] = total - gone, gone
    return used, wait, record[2] - t
  end end

  -- Concurrency. The sorted set has a member for each slot, scored by when it lapses, and there
  -- is no record. Nobody knows when a slot will be freed, so the wait is a nominal second.
  return function(_, room, units, patience, _, lifetime, set)
    local used, member = call('ZCOUNT', set, now + 1, '+inf'), format('%d', slot)
    local wait = used > room and 1000 or 0
    if units < 0 then
      queue('ZREM', set, member)
    elseif wait <= patience and (units > 0 or call('ZSCORE', set, member)) then
      local longest = tonumber(call('ZRANGE', set, -1, -1, 'WITHSCORES')[2] or 0) - now
      queue('ZADD', set, now + lifetime, member)
      queue('ZREMRANGEBYSCORE', set, '-inf', now)
      queue('PEXPIRE', set, format('%d', math.max(longest, lifetime) + grace))
    end
    return used, wait, 1000
  end
end

-- A pass runs every counter on a copy of its record, and the copies are written only if all agree.
-- There is a second pass to take a lease's whole batch, and after carrying a count over to an
-- algorithm that was edited.
local repeats = mode == CHARGE and times or mode == RENEW and 0 or 1
local carrying, has_carried = false, false
while true do
  local spec, position, number, loaded, tail = ARGV[1], 1, 0, {}, ''
  local verdict, shown, remaining, reset, longest = ALLOWED, 0, 0, 0, 0
  local fewest, delay, bearable, horizon, edited = FOREVER, 0, FOREVER, FOREVER, false
  queued = nil

  while position < #spec do
    local key, set, id, code, amount, capacity, period, weight, shadow, max_delay,
      starts, ends, next_ends, following = struct.unpack('<ddddddddddddd', spec, position)
    local kind = code == LEAKY and BUCKET or code
    local step = algorithm(kind, token)
    position, number, set = following, number + 1, KEYS[set]

    local records, record = loaded[key], nil
    if kind ~= SLOTS and amount > 0 then
      if not records then
        local packed = redis.call('GET', KEYS[key])
        records = packed and cmsgpack.unpack(packed) or {[0] = 0}
        local shift, latest = records[0] * 1000 - now + t, t
        loaded[key], records[0] = records, nil
        for other, stored in next, records do
          local expiry = stored[2] + shift
          stored[2] = expiry
          if expiry > latest then latest = expiry elseif expiry <= t then records[other] = nil end
        end
        records[0] = latest  -- until it is written
      end
      record = records[id] or {kind, t, 0}
      local old = record[1] % SAVED
      if old ~= kind and has_carried then  -- two counters claim one id; never loop over that
        record = {kind, t, 0}
      elseif old ~= kind then
        edited = true
        if not carrying then break end
        local carried = old == LOG and record[3]
          or algorithm(old)(record, FOREVER, 0, -1, amount, period, set, 0)
        record = {record[1] - old + kind, t, 0}
        step(record, FOREVER, carried, 0, amount, period, set, starts, ends, next_ends)
        records[id] = carried > 0 and record or nil
      end
    end

    -- Weight 0 charges the cost, 1 charges one, 2 charges nothing but needs some budget left.
    local need = weight == 0 and cost or 1
    local units = weight == 2 and 0 or need * repeats
    local fits, room, patience = true, capacity - need, 0
    if need == 0 or mode >= CHARGE then
      room = FOREVER
    elseif room < 0 then
      fits, room = false, FOREVER
    elseif code == LEAKY then
      if max_delay > 0 and step(record, 0, 0, -1, amount, period) > room then
        max_delay = 0  -- the queue is full
      end
      room = 0
    end
    if mode == PEEK or carrying or not fits then
      patience = -1
    elseif mode == HOLD and kind == BUCKET and shadow == 0 then
      patience = max_delay
    elseif mode == RESTORE and record then
      local held = step(record, FOREVER, 0, -1, amount, period, set, starts, ends, next_ends)
      if since <= now or (kind == FIXED and record[2] - t + now > since) then
        units = 0
      elseif record[1] > SAVED then
        units = times == 2 and math.max(cost - held, 0) or 0
      end
      record[1], since = kind + SAVED, 0
    end

    local used, wait, full = 0, 0, 0
    if amount > 0 and mode ~= RESET then
      used, wait, full =
        step(record, room, units, patience, amount, period, set, starts, ends, next_ends)
    end
    local passes = fits and (wait == 0 or wait <= patience)
    if passes and mode ~= PEEK then used = used + units end
    if mode == RESET then
      if record then records[id] = nil end
      if set then redis.call('DEL', set) end
    elseif record and record[3] > 0 then
      records[id] = record
    end
    if mode == PEEK or mode == RESTORE then
      tail = tail .. struct.pack('<dd', used, full)
    elseif shadow == 1 and not passes then
      tail = tail .. struct.pack('<d', number)
    end

    local left = capacity > used and capacity - used or 0
    if shadow == 1 then  -- counted, and nothing else
    elseif not fits then
      verdict, shown, remaining, reset = NEVER_FITS, number, left, full
    elseif not passes then
      if (kind == SLOTS and 1 or wait) > max_delay then bearable = 0 end
      if max_delay < bearable then bearable = max_delay end
      if verdict ~= NEVER_FITS and wait > longest then
        verdict, shown, remaining, reset, longest = REFUSED, number, left, full, wait
      end
    elseif verdict == ALLOWED then
      if wait > delay then delay = wait end
      if kind == FIXED and full < horizon then horizon = full end
      -- Calls left; a slot or a counter that this call does not use shows only if nothing else can.
      local calls = (kind == SLOTS or need == 0) and 2^53 or left / need
      if calls < fewest or (calls == fewest and full > reset) then
        fewest, shown, remaining, reset = calls, number, left, full
      end
    end
  end

  local batch = 1
  if mode == LEASE and repeats == 1 and verdict == ALLOWED and not edited then
    batch = math.min(times, math.floor((fewest + 1) / token))
  end
  if carrying or (verdict == ALLOWED and mode ~= PEEK and batch <= 1 and not edited) then
    for key, records in next, loaded do
      local before, expiry = records[0], t
      records[0] = nil
      for _, record in next, records do
        if record[2] > expiry then expiry = record[2] end
      end
      if expiry > t then
        records[0] = (now - t) / 1000
        -- Setting an expiry is much of a write's work. So a key with over ten minutes to live
        -- lives to the end of a minute, and its next writes in that minute leave the expiry alone.
        if expiry - t > 600000 then expiry = expiry + (t - now - expiry) % 60000 end
        if grace == 0 and expiry - before < (before - t > 600000 and 60000 or 1) then
          redis.call('SET', KEYS[key], cmsgpack.pack(records), 'KEEPTTL')
        else
          local lifetime = string.format('%d', expiry - t + grace)
          redis.call('SET', KEYS[key], cmsgpack.pack(records), 'PX', lifetime)
        end
      elseif mode == RESET or carrying then
        redis.call('DEL', KEYS[key])
      end
    end
    for i = 1, queued and #queued or 0 do redis.call(unpack(queued[i])) end
  end

  if edited or carrying then
    carrying, has_carried = not carrying, carrying
  elseif batch > 1 then
    repeats = batch
  else
    if verdict ~= ALLOWED then delay, repeats, horizon = longest, bearable, 0 end
    return struct.pack('<dddddddd', verdict, shown, remaining, reset, delay, now, repeats, horizon)
      .. tail
  end
end
