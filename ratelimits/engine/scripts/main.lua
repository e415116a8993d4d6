-- Check every counter, then charge all of them or none. Times are whole Unix milliseconds.
--
-- KEYS     A key of records for each subject and group (parts/keys.lua), and a sorted set for each
--          sliding log and concurrency counter.
-- ARGV[1]  The budget: its counters, key by key.
-- ARGV[2]  The call: its mode, time, cost and so on. More follows for RESTORE.
-- Reply    The verdict and the counter that decided it, then any notes.
--
-- protocol.py explains these, and __init__.py how the files are joined.

-- Returns the reply and, if the call is allowed, how many more like it would fit.
local function decide(mode, now, cost, times)
  -- The counter with the fewest `calls` left, the longest `delay` that any asks for, and the time
  -- until the first fixed window ends. count_key.lua fills it in.
  local answer = {calls = FOREVER, counter = 0, left = 0, reset = 0, delay = 0, horizon = FOREVER}
  local position, unsaved = 1, nil
  while position < #ARGV[1] do
    unsaved, position = count_key(position, mode, now, cost, times, answer, unsaved)
  end

  local report = answer.report  -- parts/report.lua; a plain yes has none
  local notes = report and report.notes or ''
  if report and report.refusal then return report.refusal(now) .. notes end
  if mode ~= PEEK then
    while unsaved do
      local following, key, records, shape = unsaved[1], unsaved[2], unsaved[3], unsaved[4]
      if shape then
        use('keys').save(now, unpack(unsaved, 2))
      else
        redis.call('SETRANGE', KEYS[key], HEADER_END, records)
      end
      unsaved = following
    end
    if report then report.commit() end
  end
  local counter, left, reset, delay = answer.counter, answer.left, answer.reset, answer.delay
  local reply = struct.pack(REPLY, ALLOWED, counter, left, reset, delay, now, times, answer.horizon)
  return reply .. notes, answer.calls
end

local mode, now, cost, times, _, token = struct.unpack(CALL, ARGV[2])
if now == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
if mode == LEASE then  -- take at most 1/token of the calls that fit
  local _, fitting = decide(PEEK, now, cost, 1)
  times = math.max(math.min(times, math.floor((fitting or 0) / token)), 1)
elseif mode ~= CHARGE then
  times = mode == RENEW and 0 or 1
end
return (decide(mode, now, cost, times))
