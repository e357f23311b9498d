-- The atomic steps of a set of records on Redis: see `Records` in protocols.py.
-- RECORDS maps an id to "version, wake, task, body", separated by tabs. WAKES holds "task, id" for
-- each record that has a wake time, with that as its score. TASKS holds "task, wake, id" for the same
-- records, in the order of that text: see `by_task`. Ids and tasks are JSON strings, so they hold no tab.

local META, RECORDS, WAKES, TASKS = unpack(KEYS)
local call = redis.call

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local format, born, waking = unpack(call('HMGET', META, 'format', 'born', 'waking'))
if format and tonumber(format) > FORMAT then return {'format', format} end
waking = tonumber(waking or 0) -- how many entries each index ought to have

local function parse(record) return string.match(record or '', '^([^\t]*)\t([^\t]*)\t([^\t]*)') end

-- A wake time sorts as text once it has a fixed width and no sign. It may lie before 1970.
local SHIFT = 1e15
local function task_and_wake(task, wake) return task .. string.format('\t%016.0f', wake + SHIFT) end

-- Calling Redis costs more than most commands do, so each kind of write takes many records at once.
local function call_in_batches(command, key, args)
  for i = 1, #args, 2 * BATCH do call(command, key, unpack(args, i, math.min(i + 2 * BATCH - 1, #args))) end
end

local function append(list, first, second)
  list[#list + 1] = first
  list[#list + 1] = second
end

local function index(wakes, tasks, id, wake, task)
  if not tonumber(wake) then return end
  append(wakes, wake, task .. '\t' .. id)
  append(tasks, '0', task_and_wake(task, wake) .. '\t' .. id)
end

local function fetch(ids)
  local found = {}
  for _, id in ipairs(ids) do
    local record = call('HGET', RECORDS, id)
    if record then append(found, id, record) end
  end
  return table.concat(found, '\n')
end

local function save(wakes, tasks)
  call_in_batches('ZADD', WAKES, wakes)
  call_in_batches('ZADD', TASKS, tasks)
  born = born or clock[1] .. clock[2]
  call('HSET', META, 'format', FORMAT, 'born', born, 'waking', waking)
end

-- If an eviction policy took an index or the records, make them fit each other again. This also
-- builds TASKS for records of format 1, which had none.
local function mend()
  local count = call('ZCARD', WAKES)
  local is_whole = count == waking and count == call('ZCARD', TASKS)
  if is_whole and count <= call('HLEN', RECORDS) then return end
  call('UNLINK', WAKES, TASKS)
  local all, wakes, tasks = call('HGETALL', RECORDS), {}, {}
  for i = 1, #all, 2 do
    local _, wake, task = parse(all[i + 1])
    index(wakes, tasks, all[i], wake, task)
  end
  waking = #wakes / 2
  save(wakes, tasks)
end

local steps = {}

function steps.get(text)
  local ids = {}
  for id in string.gmatch(text, '[^\n]+') do ids[#ids + 1] = id end
  return {now, fetch(ids)}
end

function steps.scan(position)
  local page = call('HSCAN', RECORDS, position, 'COUNT', BATCH)
  return {table.concat(page[2], '\n'), page[1]}
end

function steps.earliest(limit, given_time)
  mend()
  if format and tonumber(format) < FORMAT then save({}, {}) end
  now = tonumber(given_time) or now
  local ids = call('ZRANGEBYSCORE', WAKES, '-inf', now, 'LIMIT', 0, limit)
  for i, member in ipairs(ids) do ids[i] = string.match(member, '\t(.*)') end
  local count = call('ZCOUNT', WAKES, '-inf', now)
  return {now, fetch(ids), call('ZRANGE', WAKES, count, count, 'WITHSCORES')[2] or ''}
end

function steps.by_wake(limit, time)
  return table.concat(call('ZRANGEBYSCORE', WAKES, '-inf', time, 'LIMIT', 0, limit), '\n')
end

function steps.by_task(tasks, limit, time)
  local found = {}
  for task in string.gmatch(tasks, '[^\n]+') do
    local from, to = '(' .. task, '(' .. task_and_wake(task, time + 1)
    for _, entry in ipairs(call('ZRANGEBYLEX', TASKS, from, to, 'LIMIT', 0, limit)) do
      local shifted, id = string.match(entry, '\t([^\t]*)\t(.*)')
      found[#found + 1] = string.format('%.0f\t', shifted - SHIFT) .. task .. '\t' .. id
    end
  end
  return table.concat(found, '\n')
end

function steps.swap(text)
  -- `earliest` can still tell later that an index was evicted, but not that the records were.
  if waking > 0 and call('EXISTS', RECORDS) == 0 then mend() end
  local answers, records, wakes, tasks, old_wakes, old_tasks, from = {}, {}, {}, {}, {}, {}, 1
  while from < #text do
    local id, expected, start = string.match(text, '^([^\t]*)\t([^\t]*)\t()', from)
    from = string.find(text, '\n', start, true) + 1 -- a pattern would be slow to pass over the body
    local new = string.sub(text, start, from - 2)
    local old_version, old_wake, old_task = parse(call('HGET', RECORDS, id))
    local version, wake, task = parse(new)
    local fits = (old_version or '') == expected
    answers[#answers + 1] = (fits or old_version == version) and '1' or '0'
    if fits then
      if tonumber(old_wake) then
        append(old_tasks, task_and_wake(old_task, old_wake) .. '\t' .. id)
        if old_task ~= task or wake == '' then append(old_wakes, old_task .. '\t' .. id) end
      end
      if version then append(records, id, new) else call('HDEL', RECORDS, id) end
      index(wakes, tasks, id, wake, task)
    end
  end
  call_in_batches('HSET', RECORDS, records)
  call_in_batches('ZREM', WAKES, old_wakes)
  call_in_batches('ZREM', TASKS, old_tasks)
  waking = waking + #wakes / 2 - #old_tasks
  save(wakes, tasks)
  return table.concat(answers)
end

local answer = steps[ARGV[1]](unpack(ARGV, 2))
return {'ok', answer, born or ''}
