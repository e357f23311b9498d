-- What the steps that write have in common: the log, the removals, and saving. This follows map.lua.

local COUNTS = {'total', 'trimmed', 'bytes', 'peak', 'joins', 'timeouts', 'removals', 'forgotten', 'forget_at'}
if exists then
  load({'last', 'born', unpack(COUNTS)})
else
  call('UNLINK', DUE, SEEN, OWN, VALUES, LOG, MARKS, REMOVALS, TAGS)
  meta.last, meta.born, meta.stalls = wall_us, wall_us, 0
end
for _, name in ipairs(COUNTS) do meta[name] = meta[name] or 0 end
local is_current = meta.format == FORMAT
if is_current then stored.format, stored.kind, stored.pauses, stored.shape = FORMAT, kind, pauses, meta.shape end

local lines = {}

local function since(moment)
  local passed = wall - moment
  for i = #forgiven, 1, -1 do
    if forgiven[i][2] <= moment then break end
    passed = passed - (forgiven[i][2] - math.max(forgiven[i][1], moment))
  end
  return passed
end

local function idled_since(moment)
  return meta.idle > 0 and math.max(math.min(wall, stops_at) - math.max(moment, meta.horizon), 0) or 0
end

local lead, heard_us, longest, idle = match(ARGV[5], '(%d+) (%d+) (%d+) (%d+)')  -- the `Pace`
heard_us = heard_us == '0' and clock_us or math.min(heard_us, clock_us)
local advance = math.max(lead - since(math.floor(heard_us / 1000) - meta.skew), 0)

local function run_on(is_idle, size)
  if is_paused and advance == 0 then
    table.remove(forgiven)  -- it goes on
  else
    for name, value in pairs(resumed) do meta[name] = value end
    meta.longest = math.max(longest, size > 0 and meta.longest or 0)
    meta.horizon = math.max(meta.horizon, wall + advance)
    meta.idle = is_idle and forgives and advance > 0 and number(idle) or 0
  end
  if #forgiven > PAUSES_KEPT then table.remove(forgiven, 1) end
end

local function log(event, name, seen, value)
  lines[#lines + 1] = event .. '\t' .. name .. '\t' .. seen .. '\t' .. value
end

local function append()
  local previous, text = meta.last, concat(lines, '\n')
  meta.last, meta.total = math.max(previous, clock_us) + #lines, meta.total + #lines
  meta.bytes = meta.bytes + #text
  call('XADD', LOG, int(meta.last) .. '-0', 'previous', int(previous), 'total', int(meta.total), 'text', text)
  while true do
    local long = meta.total - meta.trimmed > math.max(LOG_EVENTS, 4 * meta.peak) + 2 * BATCH
    local before = long and '+' or meta.bytes > LOG_BYTES and int(clock_us - LOG_GRACE_MS * 1000)
    local oldest = before and call('XRANGE', LOG, '-', before, 'COUNT', 1)[1]
    if not oldest then break end
    meta.trimmed, meta.bytes = number(oldest[2][4]), meta.bytes - #oldest[2][6]
    call('XDEL', LOG, oldest[1])
  end
end

local function must_forget() return meta.forget_at > 0 and meta.forget_at <= clock_us end

local function forget_removals()
  local due = math.min(call('ZCOUNT', REMOVALS, '-inf', int(clock_us - REMEMBERED_MS * 1000)), BATCH)
  if due > 0 then
    meta.forgotten = math.max(meta.forgotten, call('ZRANGE', REMOVALS, due - 1, due - 1, 'WITHSCORES')[2])
    call('ZREMRANGEBYRANK', REMOVALS, 0, due - 1)
  end
  local oldest = call('ZRANGE', REMOVALS, 0, 0, 'WITHSCORES')[2]
  meta.forget_at = oldest and oldest + REMEMBERED_MS * 1000 + 1000000 or 0
end

local function save(is_idle)
  local size, texts, args = call('ZCARD', DUE), {}, {}
  run_on(is_idle, size)
  for i, pause in ipairs(forgiven) do texts[i] = format('%d,%d', pause[1], pause[2]) end
  meta.format, meta.wall, meta.forgiven = FORMAT, wall, concat(texts, ' ')
  meta.peak, meta.shape = math.max(meta.peak, size), shape()
  if #lines > 0 then append() end
  if must_forget() then forget_removals() end
  for name, value in pairs(meta) do
    if value ~= stored[name] then
      args[#args + 1] = name
      args[#args + 1] = type(value) == 'number' and int(value) or value
    end
  end
  many('HSET', META, args)
end

-- Most of a batch falls in a few milliseconds, so its times are written out once each.
local as_text = setmetatable({}, {__index = function(known, value)
  known[value] = int(value)
  return known[value]
end})

local removals = {}  -- those that have been fetched, by name

local function delete(names)
  many('ZREM', DUE, names)
  for _, hash in ipairs({SEEN, OWN, VALUES, MARKS}) do many('HDEL', hash, names) end
end

local function remember(name, made_us)
  if made_us > math.max(removals[name] or 0, meta.forgotten) then
    removals[name] = made_us
    call('ZADD', REMOVALS, int(made_us), name)
    if meta.forget_at == 0 then meta.forget_at = made_us + REMEMBERED_MS * 1000 end
  end
end

local function finish()
  local answer = steps[step](unpack(ARGV, 6))
  return {'ok', answer, meta.format and int(meta.born) or ''}
end
