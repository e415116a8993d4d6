-- Carries what was spent over to a limit of another period or algorithm. See rearrange.lua.

local LATEST = 4e12  -- that the directory can hold; a bucket's debt may last longer

local carry = {}

-- A sliding log's sorted set is out of reach once it is replaced, so it retires as a sliding
-- window.
local function operations_of(entry)
  local kind = entry.name % KINDS
  return algorithm(kind == SLIDING_LOG and entry.retired > 0 and SLIDING_WINDOW or kind)
end

local function is_bucket(counter)
  return counter.kind == TOKEN_BUCKET or counter.kind == LEAKY_BUCKET
end

local function as_window(log)
  return {kind = SLIDING_WINDOW, period = log.period, amount = FOREVER}
end

-- Its charges, and the time until which it counts any. They get the fields of a move (moves.lua):
-- `from`, `to` and `whole` here, and `placed` in `replay`. `time` and `units` are what the heir is
-- to take, which `shortened` may lower. A bucket that takes over from another starts to drain
-- them at `drains_from`, backdated by the `part` of a unit that had drained already.
local function history_of(entry, now, drained)
  local history, ends, earliest = operations_of(entry).history(entry.record, entry.period, drained)
  for _, charge in ipairs(history) do
    charge.early, charge.from = charge.early or charge.from, math.max(charge.from, earliest or 0)
    charge.time = math.min(charge.time, now)
    charge.to, charge.whole = charge.time, charge.units
  end
  return history, ends
end

-- A record that holds these charges, oldest first.
local function replay(history, counter, now)
  local operations, record, latest = algorithm(counter.kind), BLANK, nil
  for _, charge in ipairs(history) do
    local time = charge.time
    if is_bucket(counter) and charge.drains_from then
      time = charge.drains_from - math.floor(charge.part * counter.period / counter.amount)
    end
    charge.placed = math.min(time, now)
    if charge.units > 0 then
      record = operations.amend(record, counter, now, charge.units, charge.placed)
      latest = math.min(charge.time, now)
    end
  end
  if not (latest and is_bucket(counter)) then return record end
  local drained_to = history[#history].drains_from  -- so that a new amount is not backdated too
  if drained_to then record = select(4, use('look')(counter)(record, math.min(drained_to, now))) end
  return operations.redate(record, counter.period, history, latest)
end

-- Returns the heir's record, and its moves. A retired log is a sliding window already, and a replay
-- would forget when its slices began.
local function take_over(source, history, counter, now)
  local is_alike = source.period == counter.period and counter.kind == SLIDING_WINDOW
  if is_alike and source.retired > 0 and source.name % KINDS == SLIDING_LOG then
    return source.record, source.moves
  end
  local record = replay(history, counter, now)
  local expiry = math.min(select(2, struct.unpack(RECORD_HEAD, record)), LATEST)
  return record, use('moves').pack(history, source.moves, now, expiry)
end

-- Also returns the time until it is whole.
local function used(record, counter, now)
  local units, _, reset = use('look')(counter)(record, now)
  return units, reset
end

-- Leaves only the newest units that add up to `most`, which is noted if that leaves any off.
local function newest(history, most)
  local room = most
  for i = #history, 1, -1 do
    local charge = history[i]
    if charge.units > room then charge.units, history.cut_to = room, most end
    room = room - charge.units
  end
  return history
end

-- What a longer record hands to a shorter limit. That record keeps times to 1/60 of its own period.
-- A quota takes the latest, so that it grants nothing twice. A limit of under a day takes the
-- earliest, or it would find twelve hours of a steady client's calls in one. So does any limit for
-- units that have no date.
--
-- A bucket takes only what it holds, since a debt would last for many of its periods.
local function shortened(history, counter)
  for _, charge in ipairs(history) do
    if counter.period < DAY or charge.undated then charge.time = charge.early end
    charge.drains_from = nil
  end
  return is_bucket(counter) and newest(history, counter.capacity) or history
end

-- A window counts all that was spent in it, even if a bucket has drained some of that.
local function offer(source, counter, now)
  local history = history_of(source, now, not is_bucket(counter))
  return source.period > counter.period and shortened(history, counter) or history
end

-- The records that know of a new counter's window: all with a shorter period, and all that it
-- replaces, since any one of them may be too new to have seen everything. A longer limit that stays
-- in force, by any algorithm, goes on limiting by itself.
local function sources(new, entries, in_force, now)
  local found = {}
  for _, entry in ipairs(entries) do
    local same_id = entry.id == new.id
    local current = entry.retired == 0 or entry.retired > now
    local replaced = not entry.counter and (same_id or new.counter.whole and not in_force[entry.id])
    if current and (entry.family == new.family or same_id) then
      if replaced or entry.period < new.period then found[#found + 1] = entry end
    end
  end
  return found
end

-- Also returns its moves. One that is being `restored` takes nothing from a quota of another
-- period, since SQL has allowed for that.
function carry.first_record(new, entries, in_force, now, restored)
  local counter, best, best_history, most, longest = new.counter, nil, nil, 0, FOREVER
  for _, entry in ipairs(entries) do
    if entry.name == new.name - new.name % KINDS then
      entry.taken = true
      return use('messagepack').record(entry.record, counter, now, replay)
    end
  end
  for _, source in ipairs(sources(new, entries, in_force, now)) do
    local history = offer(source, counter, now)
    local units, lasts = used(replay(history, counter, now), counter, now)
    local is_best = units > most or (units == most and lasts > longest)
    local is_in_sql = source.period >= DAY and source.period ~= new.period
    if is_best and not (restored and is_in_sql) then
      best, best_history, most, longest = source, history, units, lasts
    end
  end
  if not best then return BLANK end
  return take_over(best, best_history, counter, now)
end

-- The heir's record and moves, or those that it would take from `other` if that holds more.
local function fuller(heir, other, now)
  local counter, history = heir.counter, offer(other, heir.counter, now)
  -- A log is tried out as a window, since replaying it would overwrite its sorted set.
  local trial = counter.kind == SLIDING_LOG and as_window(heir) or counter
  local offered = used(replay(history, trial, now), trial, now)
  if used(heir.record, counter, now) >= offered then return heir.record, heir.moves end
  return take_over(other, history, counter, now)
end

-- A bucket that took only what it held now holds more. It gains what would be left of the rest.
function carry.take_more(bucket, now)
  local counter, operations = bucket.counter, algorithm(bucket.counter.kind)
  local took, takes, moves = use('moves').with_room(bucket.moves, counter.capacity)
  local amount = math.max(operations.amount_of(bucket.record), 1)
  local was = {kind = counter.kind, period = counter.period, amount = amount}
  local left = used(replay(took, was, now), was, now)
  local more = used(replay(takes, counter, now), counter, now) - left
  if more <= 0 then return bucket.record, moves end
  local drained = select(4, use('look')(counter)(bucket.record, now))
  return operations.amend(drained, counter, now, more, takes[#takes].time), moves
end

-- One with moves has taken over or been reset already, and credits may have paid for all the use
-- of one with extras.
local function is_unused(quota)
  if quota.moves or quota.counter.extras > 0 then return false end
  local is_unused_window = algorithm(quota.counter.kind).is_unused
  if is_unused_window then return is_unused_window(quota.record) end
  return select(2, struct.unpack(RECORD_HEAD, quota.record)) == 0
end

-- Around a restore, the quotas in `own` can have records that never took over from `other`.
-- The same quota by another algorithm gives way if it holds less. An unused one is to start `anew`.
function carry.catch_up(own, other, now)
  for _, quota in ipairs(own) do
    local is_heir = quota.family == other.family and quota.name ~= other.name
    if is_heir and quota.record and quota.period >= DAY then
      if quota.id == other.id then
        quota.record, quota.moves = fuller(quota, other, now)
      elseif is_unused(quota) then
        quota.anew = true
      end
    end
  end
end

-- Whether a limit that comes back can go on with its retired record.
function carry.can_return(entry, now)
  return entry.retired > now and entry.name % KINDS ~= SLIDING_LOG
end

-- Returns the entry, or nil if it counts nothing any more.
function carry.retire(entry, now)
  local history, ends = history_of(entry, now)
  if ends <= now then return nil end
  if entry.name % KINDS == SLIDING_LOG then
    entry.record, entry.moves = take_over(entry, history, as_window(entry), now)
  end
  entry.retired = math.min(ends + -ends % 1000, LATEST)
  return entry
end

function carry.charge(entry, now, units, since)
  local when = (units < 0 or entry.name % KINDS == FIXED_WINDOW) and since or 0
  local amend, counter = operations_of(entry).amend, {period = entry.period}
  entry.record, entry.moves =
    use('moves').amend(amend, entry.moves, entry.record, counter, now, units, when)
end

return carry
